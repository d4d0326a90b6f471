---
# The cluster that `vagrant up` makes. The Vagrantfile takes its machines, their addresses and
# their drives from this file, and adds flashweave_package and the way to log in.
all:
  vars:
    flashweave_cluster: vagrant
    flashweave_secrets_dir: "{{ playbook_dir }}/.vagrant/secrets"
    flashweave_copies: 2
    flashweave_transport: tcp
    flashweave_tenants:
      training:
        weight: 4
        min_bandwidth: 4MiB/s
        latency_target: 50ms
      etl:
        max_bandwidth: 8MiB/s
        max_iops: 2000
        capacity: 2GiB
        max_files: 100000

  hosts:
    node1:
      flashweave_address: 192.168.56.11
      flashweave_fsd_id: 1
      flashweave_failure_domain: rack1
      # Each is a namespace of the emulated NVMe controller, numbered from 1 in this order.
      flashweave_drives: &drives
        - {name: d0, path: "/dev/disk/by-path/pci-0000:00:0e.0-nvme-1", pool: default}
        - {name: d1, path: "/dev/disk/by-path/pci-0000:00:0e.0-nvme-2", pool: scratch}
    node2:
      flashweave_address: 192.168.56.12
      flashweave_fsd_id: 2
      flashweave_failure_domain: rack2
      flashweave_drives: *drives
    node3:
      flashweave_address: 192.168.56.13
      flashweave_fsd_id: 3
      flashweave_failure_domain: rack3
      flashweave_drives: *drives
    client:
      flashweave_address: 192.168.56.21
      flashweave_mounts:
        - {path: /mnt/training, tenant: training}
        - {path: /mnt/training-ro, tenant: training, read_only: true}
        - {path: /mnt/etl, tenant: etl}

  children:
    flashweave_fsd:
      hosts: {node1: null, node2: null, node3: null}
    flashweave_targets:
      hosts: {node1: null, node2: null, node3: null}
    flashweave_clients:
      hosts: {client: null}
    flashweave_monitoring:
      hosts: {client: null}
