# A CPU head and GPU workers that come and go with the work, on AWS. docs/cluster.md walks through it.
# Replace the two REPLACE ids, and make a token first: ray get-auth-token --generate
cluster_name: fedray
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: eu-west-1
  use_internal_ips: true # Reach the head over your VPN or a bastion.
  cache_stopped_nodes: true # `ray down` then stops the head, and keeps the disk that holds your results.

auth:
  ssh_user: ubuntu

# One image everywhere, since nodes must agree on Ray's version and on Python's patch version.
docker:
  image: rayproject/ray:2.61.0-py314-gpu
  container_name: fedray
  run_options:
    - --env RAY_AUTH_MODE=token
    - --env RAY_USAGE_STATS_ENABLED=0
    - --env RAY_USAGE_STATS_REPORT_URL=
    - --env FEDRAY_HOME=/results
    - --volume /home/ubuntu/fedray:/results

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # It runs the driver and the server actor; client actors go to the workers.
    node_config:
      InstanceType: m7i.2xlarge
      # Ray's own default group opens SSH to the world. Give one that admits only itself, and SSH from your network.
      SecurityGroupIds: &groups [sg-REPLACE]
      SubnetIds: &subnets [subnet-REPLACE]
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, Encrypted: true}}
  gpu:
    min_workers: 1 # A run needs a worker to start. This one is billed until `ray down`.
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      SecurityGroupIds: *groups
      SubnetIds: *subnets
      BlockDeviceMappings: *disk

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/source/fedray: ./fedray
  ~/source/pyproject.toml: ./pyproject.toml
  ~/source/README.md: ./README.md

initialization_commands:
  - mkdir -p ~/fedray
setup_commands:
  - pip install "ray[default]==2.61.0" torch==2.16.0 torchvision==0.29.2 mlflow==3.19.0 numba==0.68.1 optuna==5.1.0 peft==0.22.0 timm==1.1.0 ~/source
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
