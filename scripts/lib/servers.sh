# shellcheck shell=bash disable=SC2154 # make_scratch sets `scratch`.
# A throwaway Postgres and Redis on loopback. Call need_servers and make_scratch first.

# wait_for WHAT COMMAND...: polls for about 30 seconds.
wait_for() {
    local what=$1 deadline=$((SECONDS + 30))
    shift
    until "$@"; do
        ((SECONDS < deadline)) || die "gave up waiting for $what"
        sleep 0.02
    done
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

stop_postgres() {
    as_postgres_owner pg_ctl stop --silent --mode=immediate --pgdata="$scratch/postgres/data" 2>/dev/null || true
}

# Starts Postgres and exports DATABASE_URL, which holds a random password.
start_postgres() {
    local password dir=$scratch/postgres
    password=$(od -An -N12 -tx1 /dev/urandom | tr -d ' \n')
    mkdir -m 700 "$dir"
    echo "$password" >"$dir/password"
    if ((EUID == 0)); then chown -R nobody "$dir"; fi
    LC_ALL=C as_postgres_owner initdb --username=postgres --auth=scram-sha-256 --pwfile="$dir/password" \
        --encoding=UTF8 --no-locale --no-sync "$dir/data" >/dev/null
    trap 'stop_postgres; clean_up' EXIT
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
