#!/bin/bash
# In the guest: Linux's host uses a namespace by two paths, as an administrator changes it.
# Usage: multipath.sh FLASHWEAVE NAME NQN PORT, with FLASHWEAVE_CLUSTER set. The namespace has 64 MiB.
set -euxo pipefail
flashweave=$1 name=$2 nqn=$3 port=$4
PATH+=:/usr/sbin:/sbin

eventually() {
    for _ in {1..600}; do "$@" && return; sleep 0.1; done
    return 1
}
has_paths() { [[ $(find /sys/block/ -name 'nvme*c*n1' | wc -l) == "$1" ]]; }
has_sectors() { [[ $(<"/sys/block/${disk#/dev/}/size") == "$1" ]]; }
is_live() { [[ $(<"/sys/class/nvme/$1/state") == live ]]; }
paths_that_wrote() { awk '$5 > 0' /sys/block/nvme*c*n1/stat | wc -l; }

modprobe -a nvme-tcp nvme-rdma
"$flashweave" namespace allow "$name" "$(</etc/nvme/hostnqn)"
"$flashweave" namespace secret "$name" "$(</etc/nvme/hostnqn)" --out /tmp/secret.json
nvme connect -t tcp -a 127.0.0.1 -s "$port" -n "$nqn" --reconnect-delay 1 --config /tmp/secret.json
nvme connect -t rdma -a 192.168.77.1 -s "$port" -n "$nqn" --reconnect-delay 1 --config /tmp/secret.json
eventually has_paths 2
disk=$(echo /dev/nvme[0-9]n1)
[[ -b $disk ]] # One disk, not two.
echo round-robin | tee /sys/class/nvme-subsystem/*/iopolicy

# A path is reset, and then the other is taken away, under a load that is verified.
fio --name=paths --filename="$disk" --rw=randwrite --bsrange=4k-256k --direct=1 --ioengine=io_uring \
    --iodepth=8 --verify=crc32c --verify_backlog=64 --verify_state_save=0 --time_based --runtime=12 >/tmp/fio.log &
both_wrote() { [[ $(paths_that_wrote) == 2 ]]; }
eventually both_wrote
nvme reset /dev/nvme1
eventually is_live nvme1
nvme disconnect -d nvme0
wait $! || { cat /tmp/fio.log && false; }

"$flashweave" namespace grow "$name" --size 96MiB
eventually has_sectors $((96 * 2048))
head -c 8192 /dev/urandom >/tmp/data
nvme write "$disk" --start-block 20000 --block-count 1 --data-size 8192 --data /tmp/data
nvme compare "$disk" --start-block 20000 --block-count 1 --data-size 8192 --data /tmp/data
if nvme compare "$disk" --start-block 20001 --block-count 1 --data-size 8192 --data /tmp/data; then false; fi
nvme error-log /dev/nvme1 --log-entries 1 | grep -i 'compare'
nvme smart-log "$disk" | grep -E 'host_write_commands\s*: [1-9]'
nvme effects-log /dev/nvme1 --csi 0 | grep 'Reservation Acquire'

nvme resv-register "$disk" --nrkey 7 --rrega 0 --cptpl 3
nvme resv-acquire "$disk" --crkey 7 --rtype 2 --racqa 0
nvme resv-report "$disk" --eds | grep -E 'rtype\s*: 2'
nvme disconnect -n "$nqn"
