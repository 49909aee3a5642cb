# Sourced by the other scripts: makes virtual environments that hold the versions in scripts/pins/.
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
uv="$root/.venv/bin/uv"

find_python() {
    local candidate
    for candidate in ${WAKE_PYTHON:-} python3.13 python3.12 python3.14 python3 \
        "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1{3,2,4}*/bin/python "$(uv python find '>=3.12' 2>/dev/null)"; do
        if "$candidate" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "Wake needs Python 3.12 or newer, with its venv module, and found none. Install one (apt install" \
        "python3.13-venv, brew install python@3.13 or uv python install 3.13), or set WAKE_PYTHON to its path." >&2
    return 1
}

# prepare FOLDER PINS [UV ARGUMENT]...: installs scripts/pins/PINS.txt there, unless that is already done.
prepare() {
    local folder="$root/$1" pins="$root/scripts/pins/$2.txt" stamp="$root/$1/.pins-$2" wanted python
    shift 2
    wanted="$(cat "$pins" "$root/pyproject.toml" | cksum) $root"
    [[ -x "$folder/bin/python" && "$(cat "$stamp" 2>/dev/null)" == "$wanted" ]] && return
    echo "Installing pinned packages in $folder" >&2
    if [[ ! -x "$uv" || ! -x "$root/.venv/bin/python" ]]; then
        python="$(find_python)"
        "$python" -m venv --clear "$root/.venv"
        "$root/.venv/bin/python" -m pip install --quiet --disable-pip-version-check "uv==0.14.0" >&2
    fi
    [[ -x "$folder/bin/python" ]] || "$uv" venv --quiet --python "$root/.venv/bin/python" "$folder"
    "$uv" pip install --quiet --compile-bytecode --python "$folder/bin/python" -r "$pins" "$@"
    echo "$wanted" >"$stamp"
}
