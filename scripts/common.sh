# shellcheck shell=bash
# Sourced by the other scripts: finds or installs what they need, runs throwaway servers, and cleans up.
# Written for bash 3.2, which is what a Mac has.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

say() { printf '%s\n' "$*" >&2; }
die() { say "error: $*"; exit 1; }
have() { command -v "$1" >/dev/null; }

# wait_for WHAT COMMAND...: polls for about 30 seconds.
wait_for() {
    local what=$1 deadline=$((SECONDS + 30))
    shift
    until "$@"; do
        ((SECONDS < deadline)) || die "gave up waiting for $what"
        sleep 0.02
    done
}

# Installing

# Debian's packages are unpacked into this folder, not installed: that needs no root, and starts no service.
# Root's is outside its home, since Postgres then runs as another user.
if ((EUID == 0)); then
    tools=${WALCACHE_TOOLS_DIR:-/var/cache/walcache}
else
    tools=${WALCACHE_TOOLS_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/walcache}
fi
# Chromium's launcher in usr/bin looks only for an installed browser.
PATH=$PATH:$tools/usr/lib/chromium:$tools/usr/bin:$HOME/.cargo/bin

use_unpacked_libraries() {
    local dir
    for dir in "$tools"/usr/lib/*-linux-* "$tools"/lib/*-linux-*; do
        if [[ -d $dir ]]; then export LD_LIBRARY_PATH=$dir${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}; fi
    done
}
use_unpacked_libraries

unpack_debian() (
    local apt=$tools/apt package
    umask 022
    mkdir -p "$apt/lists/partial" "$apt/archives/partial" || exit
    local options=(-qq -o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt" -o "Dir::Cache::Archives=$apt/archives"
        -o Debug::NoLocking=1)
    # One unreachable source fails the update, though the others may have all we need.
    apt-get "${options[@]}" update || true
    apt-get "${options[@]}" install --yes --download-only --reinstall --no-install-recommends "$@" || exit
    for package in "$apt"/archives/*.deb; do dpkg-deb --extract "$package" "$tools" || exit; done
    rm -rf "$apt"
)

# provide HOMEBREW_FORMULA DEBIAN_PACKAGE...
provide() {
    local formula=$1
    shift
    if have apt-get; then
        say "Unpacking $1 into $tools"
        unpack_debian "$@" >&2 || die "could not fetch $1. Install it with: sudo apt-get install $*"
        use_unpacked_libraries
    elif have brew; then
        brew install "$formula" >&2
    else
        die "$1 is missing. Install it with your package manager (Debian: $*; Homebrew: $formula)."
    fi
}

need_rust() {
    have cargo || die "cargo is missing. Install Rust 1.88 or later: https://rustup.rs"
    have cc || die "a C compiler is missing. Install one (Debian: sudo apt-get install gcc; Mac: xcode-select --install)."
}

# Prints the folder of a PostgreSQL server of version 14 or later, if there is one.
find_postgres() {
    local dir on_path
    on_path=$(command -v initdb || true)
    for dir in "${on_path%/*}" {,"$tools"}/usr/lib/postgresql/*/bin /usr/pgsql-*/bin \
        {/opt/homebrew,/usr/local}/opt/postgresql*/bin; do
        if [[ -x $dir/postgres && $("$dir/postgres" --version) =~ \)\ ([0-9]+) ]] && ((BASH_REMATCH[1] >= 14)); then
            echo "$dir"
            return
        fi
    done
}

find_redis() { command -v redis-server || command -v valkey-server || true; }

# Sets and exports PG_BIN and REDIS_SERVER, unless the caller chose them.
need_servers() {
    if [[ -z ${PG_BIN:=$(find_postgres)} ]]; then
        provide postgresql@17 postgresql
        PG_BIN=$(find_postgres)
    fi
    [[ -x $PG_BIN/initdb ]] || die "no PostgreSQL 14 or later in '$PG_BIN'. Set PG_BIN to the folder that holds its initdb."
    if [[ -z ${REDIS_SERVER:=$(find_redis)} ]]; then
        provide redis redis-server redis-tools
        REDIS_SERVER=$(find_redis)
    fi
    have "$REDIS_SERVER" || die "cannot run '$REDIS_SERVER'. Set REDIS_SERVER to a redis-server or valkey-server program."
    export PG_BIN REDIS_SERVER
    PATH=$PG_BIN:$PATH
}

# Sets WALCACHE_BIN to a release build, unless the caller chose a binary.
need_walcache() {
    if [[ -z ${WALCACHE_BIN:-} ]]; then
        need_rust
        cargo build --release --locked
        WALCACHE_BIN=${CARGO_TARGET_DIR:-target}/release/walcache
    fi
}

# Throwaway servers

# Sets `scratch` to a new folder, in memory if there is room. On exit it goes, and so does every background job.
make_scratch() {
    local parent=/tmp
    if [[ -w /dev/shm ]] && (($(df -Pk /dev/shm | awk 'NR == 2 { print $4 }') >= 4 * 1024 * 1024)); then
        parent=/dev/shm
    fi
    scratch=$(mktemp -d "${WALCACHE_TEST_DIR:-$parent}/walcache-XXXXXX")
    chmod 711 "$scratch"
    trap clean_up EXIT
    trap 'exit 130' INT
    trap 'exit 143' TERM HUP
}

clean_up() {
    local pid
    for pid in $(jobs -p); do kill "$pid" 2>/dev/null || true; done
    if [[ -f $scratch/postgres/data/postmaster.pid ]]; then
        as_postgres_owner pg_ctl stop --silent --mode=immediate --pgdata="$scratch/postgres/data" || true
    fi
    wait
    rm -rf "$scratch"
}

# Postgres refuses to run as root.
as_postgres_owner() (
    cd /
    if ((EUID == 0)); then exec setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups "$@"; fi
    exec "$@"
)

# on_free_port LOG COMMAND: runs `COMMAND PORT` until one starts, and sets `port`. Only binding proves a port free.
on_free_port() {
    for _ in 1 2 3 4 5; do
        port=$((12000 + RANDOM % 20000))
        if "$2" "$port"; then return; fi
    done
    die "a server did not start:"$'\n'"$(tail -n 5 "$1")"
}

postgres_on() {
    as_postgres_owner pg_ctl start --silent --pgdata="$scratch/postgres/data" --log="$scratch/postgres/log" \
        -o "-p $1 -c wal_level=logical -c listen_addresses=127.0.0.1 -c unix_socket_directories=" 2>/dev/null
}

# Starts Postgres and exports DATABASE_URL, which holds a random password.
start_postgres() {
    local password dir=$scratch/postgres
    # The caller's own settings must not reach this server or its clients.
    unset PGHOST PGHOSTADDR PGPORT PGUSER PGDATABASE PGSERVICE PGOPTIONS PGSSLMODE
    password=$(od -An -N12 -tx1 /dev/urandom | tr -d ' \n')
    mkdir -m 700 "$dir"
    echo "$password" >"$dir/password"
    if ((EUID == 0)); then chown -R nobody "$dir"; fi
    LC_ALL=C as_postgres_owner initdb --username=postgres --auth=scram-sha-256 --pwfile="$dir/password" \
        --encoding=UTF8 --no-locale --no-sync "$dir/data" >/dev/null
    LC_ALL=C on_free_port "$dir/log" postgres_on
    export DATABASE_URL=postgres://postgres:$password@127.0.0.1:$port/postgres
}

redis_is_ready() { grep -qs 'Ready to accept connections' "$scratch/redis.log"; }
redis_has_settled() { redis_is_ready || ! kill -0 "$1" 2>/dev/null; }

redis_on() {
    "$REDIS_SERVER" --bind 127.0.0.1 --port "$1" --save '' --dir "$scratch" >"$scratch/redis.log" 2>&1 &
    wait_for "Redis to start" redis_has_settled $!
    redis_is_ready
}

# Starts Redis, exports REDIS_URL and sets `redis_cli` to the client that came with it.
start_redis() {
    on_free_port "$scratch/redis.log" redis_on
    export REDIS_URL=redis://127.0.0.1:$port
    redis_cli=$(command -v "${REDIS_SERVER%-server}-cli" || command -v redis-cli) || die "redis-cli is missing."
}

sql() { psql --no-psqlrc --quiet --no-align --tuples-only --set ON_ERROR_STOP=1 --dbname "$DATABASE_URL" "$@"; }
redis() { "$redis_cli" -u "$REDIS_URL" "$@"; }
