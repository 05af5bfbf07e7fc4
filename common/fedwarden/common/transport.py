"""gRPC options that both ends must agree on."""

_BOTH = [
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_timeout_ms", 30_000),
    # This, not the timeout above, is what notices a peer that has gone silent.
    ("grpc.http2.ping_timeout_ms", 30_000),
    ("grpc.keepalive_time_ms", 20_000),
]

CLIENT_OPTIONS = [*_BOTH, ("grpc.dns_enable_srv_queries", 0), ("grpc.enable_retries", 0)]

SERVER_OPTIONS = [
    *_BOTH,
    # Below the clients' interval, or the server hangs up on them for pinging.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # Otherwise a second coordinator could share the port without an error.
    ("grpc.so_reuseport", 0),
]
