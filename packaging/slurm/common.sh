# shellcheck shell=bash disable=SC2034
# For the prolog and the epilog, which slurmd runs as root on each node of a job.
#
# Root only opens the SSH connections. Whatever the job's user has chosen or can change (the plan, the
# folders, the report) is opened as that user.
export LC_ALL=C PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
DIRS=() START_OPTIONS=() MOUNT='' CACHE_SIZE='' SSH='ssh -o BatchMode=yes' TIME_LIMIT=3600 DRAIN_IF_LEFT=no
# shellcheck source=packaging/etc/slurm
[[ ! -e /etc/default/flashweave-slurm ]] || . /etc/default/flashweave-slurm
((${#DIRS[@]})) || exit 0
cd / || exit

as_user() { timeout --kill-after=10 "$TIME_LIMIT" runuser --user "$SLURM_JOB_USER" -- "$@"; }

home() { getent passwd "$SLURM_JOB_UID" | cut -d: -f6; }

# Sets SLURM_JOB_NODELIST, and `place`, which counts this node among them from 0.
find_place() {
    # Slurm 22.05 gives these scripts the list under another name, which its manual does not promise.
    export SLURM_JOB_NODELIST=${SLURM_JOB_NODELIST:-${SLURM_NODELIST:-$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%N)}}
    place=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | awk -v own="$SLURMD_NODENAME" '$0 == own { print NR - 1 }')
    place=${place:-0}
}

is_cancelled() { [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format='%A %T') =~ (^|$'\n')$SLURM_JOB_ID\ (COMPLETING|CANCELLED) ]]; }

# scratch start|stop OPTION...
scratch() {
    timeout --kill-after=10 "$TIME_LIMIT" flashweave scratch "$1" --via=ssh --ssh="$SSH" \
        --user="$SLURM_JOB_USER" --name="$SLURM_JOB_ID" "${DIRS[@]/#/--dir=}" "${@:2}" 2>&1 </dev/null &
    local pid=$! fifths=0
    # Slurm lets a prolog run on when its job is cancelled.
    while [[ $1 == start ]] && kill -0 $pid 2>/dev/null; do
        sleep 0.2
        if ((++fifths % 25 == 0)) && is_cancelled; then
            kill $pid
            break
        fi
    done
    wait $pid
    local status=$?
    ((status != 124)) || echo "It was cut off after $TIME_LIMIT s, which is this site's limit."
    return $status
}

# The user can shape what a command has said, so it must not pass for the script's own words.
quoted() { echo "> ${1//$'\n'/$'\n'> }"; }

# Slurm keeps nothing that these scripts print. So the user is told in a file, and the site in syslog.
report() {
    local text
    text=$(printf '%s\n' "$(date --iso-8601=seconds) $SLURMD_NODENAME: job $SLURM_JOB_ID of $SLURM_JOB_USER: $1" "${@:2}")
    logger --tag flashweave-slurm --priority daemon.err <<<"$text"
    TIME_LIMIT=30 as_user tee --append -- "$(home)/flashweave-scratch-$SLURM_JOB_ID.log" <<<"$text" >/dev/null
}
