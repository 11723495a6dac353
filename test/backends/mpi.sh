#!/usr/bin/env bash
# mpi.sh GOLDSHARD MPIEXEC PART [LOSSY_PLUGIN]: the program under a real mpirun.
source "$(dirname "$0")/common.sh"
mpirun=("$launch" "$2")

# fails_with STATUS WORDS COMMAND...: the message must come once, however many processes there are.
fails_with() {
  local status=0
  "${@:3}" >"$scratch/out" 2>"$scratch/err" || status=$?
  if [[ $status != "$1" || $(grep -c "^goldshard: .*$2" "$scratch/err") != 1 ]]; then
    fail "${*:3}: expected status $1 and \"$2\", but got $status and: $(<"$scratch/err")"
  fi
}

# statuses PROCESSES COMMAND...: prints how each process exits, and hides that from mpirun, which
# then ends the job only if one has not finalized.
statuses() {
  # shellcheck disable=SC2016  # Each process expands its own.
  "${mpirun[@]}" "$1" sh -c '"$@" >&2; echo $?' sh "${@:2}" 2>"$scratch/err" | grep -x '[0-9]*' | sort | xargs
}

# exits_with STATUSES PROCESSES COMMAND...: and every process must finalize.
exits_with() {
  local actual
  if ! actual=$(statuses "${@:2}") || [[ $actual != "$1" ]]; then
    fail "${*:3}: expected a clean end with $1, but got $actual and: $(<"$scratch/err")"
  fi
}

case $3 in
  conform)
    for ranks in 2 3 4; do
      "${mpirun[@]}" $ranks "$goldshard" conform --backend mpi | tee "$scratch/out"
      [[ $(grep -c ^PASSED "$scratch/out") == 1 ]] || fail "only rank 0 should print"
      grep -q '^all_reduce *sum *f32' "$scratch/out" || fail "MPI's reductions were not measured"
    done
    ;;
  check)
    same_digests "check --steps 2 --tp 3 --dp 2" mpi "${mpirun[@]}" 6
    same_digests "check --steps 2 --tp 2 --sp --pp 2 --model tiny-gpt2 --dtype bf16" mpi \
      "${mpirun[@]}" 4
    same_digests "check --steps 2 --model tiny-moe --dtype bf16 --dropout 0.1 --router-loss 0.1 \
      --batch 3 --seq 7 --tp 2 --sp --cp 2 --ep 2 --pp 2 --zero 3 --recompute --schedule 1f1b \
      --micro-batches 3" mpi "${mpirun[@]}" 8
    same_digests "generate --prompt-ids 1,2,3 --max-new-tokens 4 --tp 3" mpi "${mpirun[@]}" 3
    golden=("$goldshard" golden --tp 2 --dp 2 --out)
    "${golden[@]}" "$scratch/threads" >/dev/null
    "${mpirun[@]}" 4 "${golden[@]}" "$scratch/mpi" --backend mpi >/dev/null
    diff -r "$scratch/threads" "$scratch/mpi" || fail "the golden folders differ"
    ;;
  train)
    # One step in one layout, and the rest from its checkpoint in another.
    train=("$goldshard" train --backend mpi)
    "${mpirun[@]}" 4 "${train[@]}" --steps 1 --tp 2 --sp --pp 2 --save "$scratch/saved" >/dev/null
    resumed=$(digests "${mpirun[@]}" 3 "${train[@]}" --steps 3 --dp 3 --resume "$scratch/saved")
    [[ $resumed == "$(digests "$goldshard" train --steps 3)" ]] || fail "the digests differ"
    touch "$scratch/file"
    fails_with 2 "$scratch/file" "${mpirun[@]}" 2 "${train[@]}" --dp 2 --save "$scratch/file/saved"
    ;;
  errors)
    check=("$goldshard" check --backend mpi --steps 1)
    fails_with 2 "start it with mpirun -n 4" "${mpirun[@]}" 3 "${check[@]}" --tp 2 --dp 2
    fails_with 2 "start it with mpirun -n 2" "${mpirun[@]}" 1 "${check[@]}" --tp 2
    fails_with 2 "--tp needs" "${mpirun[@]}" 3 "${check[@]}" --tp three
    # Processes that were given different options.
    fails_with 3 "rank 0 passed" "${mpirun[@]}" 1 "${check[@]}" --tp 2 --seq 8 : \
      -n 1 "${check[@]}" --tp 2 --seq 16
    status=0
    "${mpirun[@]}" 2 "${check[@]}" --tp 2 --reduction rounded >"$scratch/out" 2>&1 || status=$?
    [[ $status == 1 && $(<"$scratch/out") == *DIFFERENT* ]] || fail "a difference should exit 1"
    ;;
  verdict)
    exits_with "0 0 1" 3 "$goldshard" check --backend mpi --steps 1 --tp 3 --reduction rounded
    exits_with "1 1" 2 "$goldshard" conform --backend "mpi+$4"
    ;;
  exit) # Here the program is mpi_exit.cpp.
    exits_with "0 0 3" 3 "$goldshard" runs-again
    grep -q "a process is exiting" "$scratch/err" || fail "nothing names the cause"
    [[ $(statuses 2 "$goldshard" is-stuck) == 0 ]] || fail "rank 1 should leave without rank 0"
    ;;
  srun) # A double of `srun --mpi=pmix -n 3`, which sets PMIX_RANK and none of mpirun's variables.
    srun=("${mpirun[@]}" 3 env -u OMPI_COMM_WORLD_RANK -u OMPI_COMM_WORLD_SIZE SLURM_STEP_NUM_TASKS=3)
    [[ $("${srun[@]}" "$goldshard" conform --backend mpi) == *"on 3 ranks"*PASSED ]] ||
      fail "conform should count the tasks"
    [[ $(SLURM_STEP_NUM_TASKS=1 "$goldshard" conform) == *"on 2 ranks"* ]] ||
      fail "a shell in an allocation is no job"
    train=("$goldshard" train --backend mpi --dp 3 --memory-limit 0)
    share=$("${mpirun[@]}" 3 "${train[@]}" 2>&1 | grep -o 'needs about [0-9.]* .iB') || true
    fails_with 2 "${share:?}" "${srun[@]}" "${train[@]}"
    ;;
  *) fail "there is no part $3" ;;
esac
