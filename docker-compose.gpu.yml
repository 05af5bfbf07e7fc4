# Gives every client the host's NVIDIA GPUs:
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }

services:
  a: *gpu
  b: *gpu
  c: *gpu
  d: *gpu
  e: *gpu
