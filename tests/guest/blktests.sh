#!/bin/bash
# In the guest: runs tests of a blktests checkout against the native target.
# Usage: blktests.sh tcp|rdma FLASHWEAVE CHECKOUT TEST...
#
# blktests calls this script back, as its NVME_TARGET_CONTROL. Its "cleanup" kills the target.
set -euo pipefail
PATH+=:/usr/sbin:/sbin
host_id=0f01fb42-9f7f-4856-b0b3-51e60b8de349
host_nqn=nqn.2014-08.org.nvmexpress:uuid:$host_id

namespace() { jq -r "$1" /tmp/namespace.json; }
address() { namespace ".addresses[] | select(.transport == \"$NVMET_TRTYPES\") | .$1"; }

case "$1 ${2:-}" in
'config --show-trtype') echo "$NVMET_TRTYPES" ;;
'config --show-blkdev-type') echo file ;;
'config --show-hostnqn') echo "$host_nqn" ;;
'config --show-hostid') echo "$host_id" ;;
'config --show-traddr') address host ;;
'config --show-trsvid') address port ;;
'config --show-subsys-uuid') namespace .uuid ;;
'config --show-subsysnqn') namespace .nqn ;;
setup*) /tmp/flashweave up --dir /tmp/lab ;;
cleanup*) pkill -KILL --pidfile /tmp/lab/t1/pid --logpidfile 2>/dev/null || : ;;
tcp* | rdma*)
    export NVMET_TRTYPES=$1 NVME_TARGET_CONTROL=/tmp/control NVME_IMG_SIZE=350M USE_RXE=1
    . "$(dirname "$0")/soft-roce.sh"
    modprobe -a loop xfs "nvme-$1"
    mount -t tmpfs tmpfs /mnt
    install "$0" /tmp/control
    install "$2" /tmp/flashweave
    cp -r "$3" /tmp/blktests
    /tmp/flashweave up --dir /tmp/lab --targets 1 --meta 1 --drive-size 512MiB --rdma 192.168.77.1
    /tmp/flashweave --cluster /tmp/lab namespace create blktests --target t1 --size 400MiB \
        --allow-any-host --json >/tmp/namespace.json
    # The guest has no udev to wait for.
    mkdir /tmp/bin
    printf '#!/bin/sh\nsleep 0.5\n' | install /dev/stdin /tmp/bin/udevadm
    results=$PWD/results
    cd /tmp/blktests
    PATH=/tmp/bin:$PATH ./check --output "$results" "${@:4}"
    ;;
*) exit 2 ;;
esac
