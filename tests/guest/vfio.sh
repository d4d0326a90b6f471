#!/bin/bash
# In the guest: sets huge pages aside, binds each emulated NVMe drive to VFIO, and prints their addresses in order.
set -euo pipefail
PATH+=:/usr/sbin:/sbin

echo 400 >/proc/sys/vm/nr_hugepages
mkdir -p /dev/hugepages
mount -t hugetlbfs hugetlbfs /dev/hugepages
modprobe vfio-pci
for device in /sys/bus/pci/drivers/nvme/0000:*; do
    address=${device##*/}
    echo vfio-pci >"$device/driver_override"
    echo "$address" >/sys/bus/pci/drivers/nvme/unbind
    echo "$address" >/sys/bus/pci/drivers_probe
    echo "$address"
done
