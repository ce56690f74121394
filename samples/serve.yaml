# For `serve deploy samples/serve.yaml`, or as the serveConfigV2 of a KubeRay RayService.
http_options:
  host: 0.0.0.0
  port: 8000

applications:
  - name: foveal
    import_path: foveal.cluster:build_app
    args: # any setting, by its name with underscores
      model: HuggingFaceTB/SmolVLM-256M-Instruct
      device: cuda
    deployments:
      - name: replica
        ray_actor_options: { num_cpus: 4, num_gpus: 1 } # as many GPUs as tensor_parallel_size
        num_replicas: auto
        autoscaling_config:
          min_replicas: 1 # with none, requests get a 503 and start nothing
          max_replicas: 8
          target_ongoing_requests: 64 # half of max_num_seqs leaves room while another loads
          downscale_delay_s: 600
