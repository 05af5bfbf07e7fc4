# The demo's federation, one container a party. Each mounts only its own kit; `init` alone sees
# them all, and has no network. See docs/deployment.md.
name: fedwarden

x-health: &health
  test: [CMD, fedwarden, health, /kit]
  interval: 30s
  timeout: 10s
  start_period: 2m

x-light: &light
  build:
    context: .
    dockerfile: docker/coordinator.Dockerfile
  init: true

x-client: &client
  build:
    context: .
    dockerfile: docker/client.Dockerfile
  init: true
  command: [client, /kit, --task, "fedwarden.lab.demo_task:make_task"]
  environment:
    OMP_NUM_THREADS: "1"
  healthcheck: *health
  shm_size: 1gb
  restart: on-failure:3
  depends_on:
    coordinator:
      condition: service_started

services:
  init:
    <<: *light
    command:
      - init
      - /kits
      - --keep
      - --clients=a,b,c,d,e
      - --rounds=20
      - --host=${FEDWARDEN_HOST:-coordinator}
      - --port=${FEDWARDEN_PORT:-8470}
    network_mode: none
    volumes:
      - admin:/kits/admin
      - coordinator:/kits/coordinator
      - a:/kits/a
      - b:/kits/b
      - c:/kits/c
      - d:/kits/d
      - e:/kits/e

  coordinator:
    <<: *light
    command: [coordinator, /kit]
    healthcheck: *health
    restart: on-failure:3
    volumes: ["coordinator:/kit"]
    depends_on:
      init:
        condition: service_completed_successfully

  a: { <<: *client, volumes: ["a:/kit"] }
  b: { <<: *client, volumes: ["b:/kit"] }
  c: { <<: *client, volumes: ["c:/kit"] }
  d: { <<: *client, volumes: ["d:/kit"] }
  e: { <<: *client, volumes: ["e:/kit"] }

volumes:
  admin:
  coordinator:
  a:
  b:
  c:
  d:
  e:
