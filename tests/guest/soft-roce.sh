# shellcheck shell=bash
# In the guest: a soft-RoCE adapter with the address 192.168.77.1.
modprobe -a dummy rdma_ucm rdma_rxe
ip link add roce0 mtu 9000 up type dummy
ip address add 192.168.77.1/24 dev roce0
rdma link add rxe0 type rxe netdev roce0
