#!/usr/bin/env bash
# nccl_gpu.sh GOLDSHARD: the NCCL plug-in on real GPUs.
source "$(dirname "$0")/common.sh"

gpus=$(nvidia-smi --list-gpus 2>/dev/null | grep -c ^GPU) || true
if ((gpus == 0)); then
  echo "There is no NVIDIA GPU."
  exit 77
fi

echo "=== A thread for each of $gpus GPUs"
if ((gpus == 1)); then # One rank shows too little for a pass.
  [[ $("$goldshard" conform --backend nccl --ranks 1) == *INCONCLUSIVE* ]] || fail "a check failed"
else
  "$goldshard" conform --backend nccl --ranks "$gpus"
fi
same_digests "check --steps 2 --dp $gpus --micro-batches 2" nccl

command -v mpirun >/dev/null || exit 0
# NCCL refuses two ranks on one GPU, unless it takes them for different hosts. Then they talk
# through sockets, here on the loopback interface.
export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1
# shellcheck disable=SC2016  # Each process expands its own rank.
as_hosts=(bash -c 'NCCL_HOSTID=host$OMPI_COMM_WORLD_RANK exec "$@"' bash)
for ranks in 2 4; do
  echo "=== $ranks processes on the first GPU"
  "$launch" mpirun $ranks "${as_hosts[@]}" "$goldshard" conform --backend mpi+nccl
done
same_digests "check --steps 2 --tp 2 --sp --dp 2" mpi+nccl "$launch" mpirun 4 "${as_hosts[@]}"
same_digests "train --steps 2 --tp 2 --pp 2" mpi+nccl "$launch" mpirun 4 "${as_hosts[@]}"
