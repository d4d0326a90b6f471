# shellcheck shell=bash
# For scripts/test-deploy, scripts/test-slurm and scripts/check-deploy.
PATH+=:/usr/sbin:/sbin

as_root() { if ((EUID)); then sudo "$@"; else "$@"; fi; }

install_packages() {
    local package missing=()
    for package; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "${missing[@]}"
}
