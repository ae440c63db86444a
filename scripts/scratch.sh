# shellcheck shell=bash
# Throw-away clusters for tests and benchmarks. They are removed when the script exits.

# shellcheck source=scripts/cluster.sh
. "$ROOT/scripts/cluster.sh"

SCRATCH=$DEV/scratch-$$
# Journals go on tmpfs, and these should not outlive the run.
XDG_RUNTIME_DIR=$(mktemp -d -p /dev/shm 2>/dev/null || mktemp -d)
export XDG_RUNTIME_DIR

remove_scratch() {
  local folder
  for folder in "$SCRATCH"/*/; do cluster_stop "$folder" || true; done
  rm -rf "$SCRATCH" "$XDG_RUNTIME_DIR"
}
trap remove_scratch EXIT

# Installs the wheel, if it has been built, in a new virtual environment that also sees the tests' packages.
install_wheel() {
  compgen -G "$PACKAGES/*.whl" >/dev/null || return 0
  local site='import sysconfig; print(sysconfig.get_path("purelib"))'
  export TIMECRYPT_TEST_PYTHON=$SCRATCH/python/bin/python
  (umask 022 && "$PYTHON_TOOLS/bin/python" -m venv --without-pip "$SCRATCH/python")
  "$PYTHON_TOOLS/bin/python" -c "$site" >"$("$TIMECRYPT_TEST_PYTHON" -c "$site")/tools.pth"
  logged "$SCRATCH/python/log" "$PYTHON_TOOLS/bin/pip" --python "$TIMECRYPT_TEST_PYTHON" install --no-index "$PACKAGES"/*.whl
}

# The editions of TimescaleDB that can be run here. The Community build runs as either, by its licence setting.
editions() {
  echo apache
  if has_community_edition; then echo community; fi
}

# In place of an edition, "stock" is a store with neither extension, and "shards" such a store with three shards.
is_stock() { [[ $1 = @(stock|shards) ]]; }

# Starts the cluster $1 with the edition $2. Further arguments are lines for postgresql.conf.
scratch_cluster() {
  local folder=$SCRATCH/$1 licence=apache
  if [ "$2" = community ]; then licence=timescale; fi
  shift 2
  cluster_create "$folder" "timescaledb.license = '$licence'" "$@"
  cluster_start "$folder"
}

# Starts a store and a gateway with the edition $1, and tells testkit where they are. Further
# arguments are lines for the postgresql.conf of both.
start_servers() {
  local plain=() shard
  if is_stock "$1"; then plain=("shared_preload_libraries = ''"); fi
  scratch_cluster store "$@" "${plain[@]}"
  export TIMECRYPT_TEST_KIND=$1 TIMECRYPT_TEST_SHARDS=
  if [ "$1" = shards ]; then
    for shard in 1 2 3; do
      scratch_cluster "shard-$shard" "$@" "${plain[@]}" "shared_buffers = 64MB" "ssl = off"
      TIMECRYPT_TEST_SHARDS+="$(cluster_url "$SCRATCH/shard-$shard") "
    done
  fi
  # Tests and benchmarks compact when they mean to. The test of the worker turns it on while the others wait.
  scratch_cluster gateway "$@" "shared_preload_libraries = 'timescaledb, timecrypt_fdw'" \
    "timecrypt.maintenance_interval = 0"
  TIMECRYPT_TEST_STORE=$(cluster_url "$SCRATCH/store")
  TIMECRYPT_TEST_GATEWAY=$(cluster_url "$SCRATCH/gateway")
  export TIMECRYPT_TEST_STORE TIMECRYPT_TEST_GATEWAY TIMECRYPT_TEST_BIN=$BIN TIMECRYPT_TEST_STORE_FOLDER=$SCRATCH/store
}

remove_servers() {
  cluster_remove "$SCRATCH/gateway"
  local folder
  for folder in "$SCRATCH/store" "$SCRATCH"/shard-*; do cluster_remove "$folder"; done
}
