#!/bin/bash
# In the guest: Linux's host authenticates with DH-HMAC-CHAP.
# Usage: secrets.sh ADDRESS PORT NQN HOST_NQN HOST_ID, in a folder that has right.json and wrong.json.
set -euxo pipefail
PATH+=:/usr/sbin:/sbin
at=(--transport tcp --traddr "$1" --trsvcid "$2" --hostnqn "$4" --hostid "$5")

modprobe nvme-tcp
refused() { ! nvme connect "${at[@]}" --nqn "$@" 2>&1; }
refused "$3" | grep 'Required key not available'
refused "$3" --config wrong.json | grep 'Key was rejected'
[[ ! -e /dev/nvme0n1 ]]

# nvme-cli never gives a secret to discovery, but the kernel can.
secret=$(grep -o -m 1 'DHHC-1:[^"]*' right.json)
echo "nqn=nqn.2014-08.org.nvmexpress.discovery,transport=tcp,traddr=$1,trsvcid=$2,hostnqn=$4,hostid=$5,dhchap_secret=$secret" >/dev/nvme-fabrics
[[ $(nvme get-log /dev/nvme0 --log-id 0x70 --log-len 4096 --raw-binary | grep -ao 'nqn.[-.0-9]*io.flashweave:[-:a-z0-9]*') == "$3" ]]
nvme disconnect --device nvme0

nvme connect "${at[@]}" --nqn "$3" --config right.json
for _ in {1..600}; do [[ -b /dev/nvme0n1 ]] || sleep 0.1; done
grep -q DHHC-1 /sys/class/nvme/nvme0/dhchap_ctrl_secret # The target has proven itself too.
head -c 1M /dev/urandom >/tmp/data
dd if=/tmp/data of=/dev/nvme0n1 bs=1M oflag=direct
nvme reset /dev/nvme0
dd if=/dev/nvme0n1 bs=1M count=1 iflag=direct | cmp - /tmp/data
nvme disconnect --nqn "$3"
echo verified
