"""What both ends of a connection must agree on."""

PROTOCOL = 2
HEARTBEAT_SECONDS = 5  # How often the coordinator repeats whom it is waiting for.

_BOTH = [
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_timeout_ms", 30_000),
    # This, not the timeout above, is what notices a peer that has gone silent.
    ("grpc.http2.ping_timeout_ms", 30_000),
    ("grpc.keepalive_time_ms", 20_000),
]

CLIENT_OPTIONS = [
    *_BOTH,
    ("grpc.dns_enable_srv_queries", 0),
    ("grpc.enable_retries", 0),
    # Each attempt gets a new connection, not a shared one that is waiting out gRPC's back-off.
    ("grpc.use_local_subchannel_pool", 1),
]

SERVER_OPTIONS = [
    *_BOTH,
    # Below the clients' interval, or the server hangs up on them for pinging.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # Otherwise a second coordinator could share the port without an error.
    ("grpc.so_reuseport", 0),
    ("grpc.max_concurrent_streams", 4),
    # Left to itself, gRPC widens each stream's window until it buffers whole uploads.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 20),
]
