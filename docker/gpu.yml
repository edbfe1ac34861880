# docker compose -f docker-compose.yml -f docker/gpu.yml up --build --wait
services:
  worker:
    build:
      args:
        TORCH_INDEX: https://pypi.org/simple # its torch is the CUDA build
        COMPILER: g++
    environment:
      HOPMIX_DEVICE: cuda # with no GPU the worker exits, and never falls back to the CPU
    deploy:
      replicas: ${WORKERS:-1}
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }
