# The scripts do the work. They honour PG_CONFIG, TIMESCALEDB_ROOT and TIMECRYPT_DEV: see
# scripts/common.sh.

export PG_CONFIG FILE ARGS SHARDS

.PHONY: build setup demo test soak fuzz lint versions bench install package acceptance up second-store down env clean

build: setup
	@scripts/build.sh

setup:
	@scripts/setup.sh

demo: up
	@scripts/demo.sh

test:
	@scripts/setup.sh test
	@scripts/build.sh tests
	@scripts/wheel.sh
	@scripts/test.sh

soak: setup
	@scripts/build.sh tests
	@scripts/soak.sh

fuzz:
	@scripts/fuzz.sh $(ARGS)

lint:
	@scripts/setup.sh lint
	@scripts/lint.sh

versions:
	@scripts/setup.sh lint
	@scripts/versions.sh $(ARGS)

bench:
	@scripts/setup.sh bench
	@scripts/build.sh bench
	@scripts/wheel.sh
	@scripts/bench.sh

install:
	@scripts/setup.sh install
	@scripts/install.sh

package:
	@scripts/setup.sh package
	@scripts/package.sh
	@scripts/static.sh
	@scripts/wheel.sh

acceptance: package
	@scripts/setup.sh acceptance
	@scripts/acceptance.sh

up: build
	@scripts/dev.sh up

# A second store for oblivious queries. Both are yours here, so they hide nothing from you.
second-store: up
	@scripts/dev.sh second-store

down env:
	@scripts/dev.sh $@

# Also deletes the private clusters, with their data and their identity.
clean:
	@scripts/dev.sh clean
	cargo clean
