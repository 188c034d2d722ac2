# Each target does its own set-up: system packages through apt, and Python packages in .venv.
PYTHON ?= python3
PACKAGES := g++ pkg-config cmake ninja-build git python3-dev python3-venv libfmt-dev nlohmann-json3-dev libcli11-dev libxxhash-dev libgtest-dev

# C++ programs fall back on the NVRTC in .venv where there is no CUDA toolkit.
RUN := env PYTHONPATH="$(CURDIR)/build/dev/python" \
  LD_LIBRARY_PATH="$${LD_LIBRARY_PATH:+$$LD_LIBRARY_PATH:}$$(echo "$(CURDIR)"/.venv/lib/python3*/site-packages/nvidia/cu13/lib):$$(echo "$(CURDIR)"/.venv/lib/python3*/site-packages/nvidia/cuda_nvrtc/lib)"

.PHONY: demo test build lint test-install bench format packages

demo: build/dev/build.ninja
	cmake --build --preset dev --target attention
	@$(RUN) build/dev/examples/attention

test: build .venv/test.stamp
	@$(RUN) OMP_NUM_THREADS=1 ctest --test-dir build/dev --parallel "$$(nproc)" --verbose --no-tests=error >build/ctest.log; \
	  status=$$?; if [ $$status = 0 ]; then grep -E 'Kernels run on|PASSED|SKIPPED|Test +#|tests passed' build/ctest.log; else cat build/ctest.log; fi; exit $$status
	@$(RUN) .venv/bin/pytest -q

build: build/dev/build.ninja
	cmake --build --preset dev

lint: build .venv/test.stamp
	scripts/install-system-packages clang-format clang-tidy libopenmpi-dev
	cmake --preset dev >/dev/null
	scripts/lint

test-install: .venv/build.stamp | packages
	@$(RUN) env -u PYTHONPATH scripts/test-install

bench: build .venv/test.stamp
	@$(RUN) .venv/bin/python -m bench $(ARGS)

format: .venv/test.stamp
	git ls-files --cached --others --exclude-standard '*.c' '*.h' '*.cpp' '*.hpp' '*.cuh' | xargs clang-format -i
	.venv/bin/ruff check -q --select I --fix
	.venv/bin/ruff format -q

packages:
	@scripts/install-system-packages $(PACKAGES)

.venv/bin/python: | packages
	$(PYTHON) -m venv .venv

.venv/%.stamp: requirements/%.txt | .venv/bin/python
	.venv/bin/pip install -q -r $<
	touch $@

.venv/test.stamp: .venv/build.stamp

build/dev/build.ninja: | .venv/build.stamp
	cmake --preset dev
