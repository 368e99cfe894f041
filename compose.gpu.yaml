# docker compose -f compose.yaml -f compose.gpu.yaml up
services:
  server:
    image: loramux-gpu # not the name that the CPU image is built under
    pull_policy: build
    build:
      target: gpu
    volumes:
      - kernels:/kernels
    shm_size: 2gb # for NCCL, with --tensor-parallel. Only what is used takes memory
    ulimits:
      memlock: -1 # host adapter memory is pinned
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  kernels:
