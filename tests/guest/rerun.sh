#!/bin/bash
# In the guest: sets up soft-RoCE, and runs one of the Rust tests there. Usage: rerun.sh TEST
set -euo pipefail
PATH+=:/usr/sbin:/sbin

. ./soft-roce.sh

# Programs start far sooner from memory than from the shared folder.
mkdir /tmp/shared
cp "/run/guest/host$PWD"/{*.sh,flashweave,tests,libcuda.so} /tmp/shared
export LD_LIBRARY_PATH=/tmp/shared
FLASHWEAVE_TEST_INSIDE=/tmp/shared exec /tmp/shared/tests --exact "$1" --nocapture
