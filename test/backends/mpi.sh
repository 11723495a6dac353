#!/usr/bin/env bash
# mpi.sh GOLDSHARD MPIEXEC PART: the program under a real mpirun.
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
  *) fail "there is no part $3" ;;
esac
