# docker compose up foveal, or: docker compose up foveal-cuda
# Settings are FOVEAL_* lines in .env, such as FOVEAL_MODEL=Qwen/Qwen3-VL-2B-Instruct.
x-server: &server
  env_file: [{ path: .env, required: false }]
  environment: &environment
    FOVEAL_PORT: 8000
    FOVEAL_PUBLISHED_AT: "${FOVEAL_PUBLISH:-127.0.0.1:8000}"
  ports: ["${FOVEAL_PUBLISH:-127.0.0.1:8000}:8000"]
  volumes: ["models:/models"]
  init: true
  restart: unless-stopped
  shm_size: 2gb # for Ray's objects and NCCL
  stop_grace_period: 30s # longer than --shutdown-grace

services:
  foveal:
    <<: *server
    build: .

  foveal-cuda:
    <<: *server
    profiles: [cuda]
    # Without the device, a broken driver would leave it serving from the CPU.
    environment:
      <<: *environment
      FOVEAL_DEVICE: "${FOVEAL_DEVICE:-cuda}"
    build: { context: ., args: { DEVICE: cuda } }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

volumes:
  models:
