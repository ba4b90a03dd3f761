# Every target sets up what it needs in a local environment.
# MPI=auto uses the machine's MPI if it has one; MPI=openmpi and MPI=mpich use that wheel.
MPI ?= auto
VENV := .venv$(if $(filter auto,$(MPI)),,-$(MPI))
PY := $(CURDIR)/$(VENV)/bin/python
MPIEXEC = PYTHON=$(PY) timeout 600 scripts/mpiexec
# The fault tests mostly sleep, so several run at once. The SPMD launches keep the processors busy.
SIDE_BY_SIDE := -n 4 --dist loadgroup --ignore tests/test_spmd.py

# The tests start Python thousands of times, and compiling refcomm each time would take minutes.
unexport PYTHONDONTWRITEBYTECODE

UCC := $(CURDIR)/.venv-ucc
# conda-forge builds PETSc and HDF5 on either MPI.
LIBRARIES_MPI := $(patsubst auto,mpich,$(MPI))
LIBRARIES := $(CURDIR)/.venv-libraries-$(LIBRARIES_MPI)
FENICS := $(CURDIR)/.venv-fenics-$(LIBRARIES_MPI)
# Other MPIs, Pythons and NumPys, each in an environment of its own.
MATRIX := openmpi-4.1 oldest newest ucc-1.5
MATRIX_FAULTS = $(patsubst %,tests/faults/test_%.py,deadlocks disagreement exits finalizers monitored_barrier) \
	tests/intercept/test_programs.py tests/verify/test_mpi4py.py::test_the_job_is_ended tests/plugin/test_launch.py \
	tests/doctor/test_jobs.py::test_a_healthy_job_on_the_simulated_gpu
MATRIX_ENV := $(CURDIR)/.venv-matrix-
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))

.PHONY: demo test test-extended test-ucc test-gpu test-torch test-torch-watched test-frameworks test-outside test-slurm test-hosts
.PHONY: bench-exact-sum gpu-wheels test-matrix test-libraries test-fenics test-libraries-outside bench-libraries
.PHONY: docs lint coverage bench-ways bench bench-ucc bench-causes bench-costs bench-steps bench-pytest bench-verify bench-torch campaign clean

demo: $(VENV)/.base
	$(PY) examples/demo.py

test: MARKS = not extended
test-extended: MARKS = extended
test test-extended: $(VENV)/.test
	$(PY) -m pytest -q -rs -m "$(MARKS)" tests/test_spmd.py $(PYTEST_ARGS)
	$(PY) -m pytest -q -rs -m "$(MARKS)" tests $(SIDE_BY_SIDE) $(PYTEST_ARGS)

test-ucc: export REFCOMM_BACKEND = ucc
test-ucc: $(UCC)/.test
	$(UCC)/bin/python -m pytest -q -rs --no-skips tests/test_spmd.py $(PYTEST_ARGS)
	$(UCC)/bin/python -m pytest -q -rs --no-skips tests/ucc tests/faults $(SIDE_BY_SIDE) $(PYTEST_ARGS)

test-matrix: $(MATRIX:%=test-matrix-%)

# Intel MPI buffers a send of many megabytes, so that program does not deadlock.
test-matrix-newest: MATRIX_FAULTS += -k "not all_send_a_large_message"
test-matrix-ucc-1.5: export REFCOMM_BACKEND = ucc
test-matrix-ucc-1.5: MATRIX_FAULTS += tests/ucc
test-matrix-%: $(MATRIX_ENV)%/.test
	$(<D)/bin/python -m pytest -q -rs --no-skips tests/on_matrix.py $(PYTEST_ARGS)
	$(<D)/bin/python -m pytest -q -rs --no-skips -m "not mpi_4 and not extended" $(MATRIX_FAULTS) $(SIDE_BY_SIDE) $(PYTEST_ARGS)

# Uses the CuPy, PyTorch, mpi4py and pytest that python3 has. It needs no network once WHEELS holds the rest.
WHEELS ?= build/wheels
test-gpu: PY = $(CURDIR)/.venv-gpu/bin/python
test-gpu: GPU_SITE = "$$($(PY) -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
test-gpu: NEEDED = pytest-mpi $(shell python3 -c 'import mpi4py; mpi4py.rc.initialize = False; import mpi4py.MPI' \
	2>/dev/null && command -v mpiexec >/dev/null || echo openmpi)
test-gpu: | $(WHEELS)
	python3 -m venv --clear --without-pip .venv-gpu
	python3 -c 'import sys; print(*filter(None, sys.path), sep="\n")' > $(GPU_SITE)/outer.pth
	@# CuPy looks for its compiler in site-packages itself, and not on the path.
	python3 -c 'import nvidia, os, sys; os.symlink(next(iter(nvidia.__path__)), sys.argv[1])' $(GPU_SITE)/nvidia \
		2>/dev/null || echo "There are no NVIDIA wheels, so CuPy needs the machine's CUDA toolkit."
	$(PY) -m pip install --quiet --no-deps --ignore-installed --no-index --find-links $(WHEELS) $(NEEDED)
	$(PY) -m tests.gpu.report $(GPU_ARGS)

gpu-wheels: | $(WHEELS)

$(WHEELS):
	python3 -m pip download --quiet --no-deps --retries 0 --dest $@ openmpi pytest-mpi || { rm -rf $@; \
		echo "Run 'make gpu-wheels' where there is a network, and copy $@ here."; exit 1; }

test-torch: $(VENV)/.test
	$(MPIEXEC) -n 4 $(PY) scripts/distributed_test.py

# PyTorch's tests must go the same way on gloo, watched or not.
test-torch-watched: export GLOO_SOCKET_IFNAME = lo
test-torch-watched: $(VENV)/.test
	mkdir -p build
	$(MPIEXEC) -n 4 $(PY) scripts/distributed_test.py --verbose --backend gloo > build/gloo-plain.txt
	$(MPIEXEC) -n 4 $(PY) scripts/distributed_test.py --verbose --backend gloo --watch > build/gloo-watched.txt
	diff build/gloo-plain.txt build/gloo-watched.txt
	tail -n 1 build/gloo-watched.txt

test-frameworks: $(VENV)/.test
	$(PY) -m pip install --quiet --editable ".[frameworks]"
	$(PY) -m pytest -q --no-skips tests/watch/on_frameworks.py $(PYTEST_ARGS)

test-outside: $(VENV)/.test
	$(PY) scripts/run_outside_programs.py
	$(PY) -m pytest -q --no-skips tests/plugin/on_outside.py

test-libraries: $(LIBRARIES)/.test
	$(LIBRARIES)/bin/python -m pytest -q --no-skips -n 3 tests/native/on_libraries.py $(PYTEST_ARGS)

test-libraries-outside: $(LIBRARIES)/.test
	$(LIBRARIES)/bin/python scripts/run_outside_programs.py petsc4py-tests h5py-tests

test-fenics: $(FENICS)/.test
	$(FENICS)/bin/python -m pytest -q --no-skips tests/native/on_fenics.py $(PYTEST_ARGS)

# Both need root. Debian's packages are unpacked here, and only the test sees them. The jobs mostly sleep.
test-slurm: $(VENV)/.test
	scripts/with_packages iproute2 libpmix-dev munge slurm-client slurmctld slurmd -- scripts/private_slurm \
		$(PY) -m pytest -q --no-skips -n 6 tests/cluster/on_slurm.py $(PYTEST_ARGS)

test-hosts: $(VENV)/.test
	scripts/with_packages iproute2 nftables -- \
		$(PY) -m pytest -q --no-skips -n 3 tests/cluster/on_hosts.py $(PYTEST_ARGS)

lint: $(VENV)/.test
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo

# mkdocstrings formats signatures with ruff, which it looks for on the PATH.
docs: $(VENV)/.test
	PATH="$(dir $(PY)):$$PATH" $(PY) -m mkdocs build

# Every rank of every job writes a file of its own, and they are added up.
coverage: export COVERAGE_PROCESS_START = $(CURDIR)/pyproject.toml
coverage: export COVERAGE_FILE = $(CURDIR)/build/coverage/data
coverage: $(VENV)/.test
	rm -rf build/coverage && mkdir -p build/coverage
	$(PY) -m pytest -q -n 3 -m "not extended" $(or $(PYTEST_ARGS),tests)
	COVERAGE_PROCESS_START= $(PY) -m coverage combine --quiet
	COVERAGE_PROCESS_START= $(PY) -m coverage report

BENCH = $(MPIEXEC) -n 2 --bind-to core $(PY)
BENCH_ARGS ?= all --sizes 8,64K,1M,16M,64M --compare --no-gloo

bench: $(VENV)/.base
	$(BENCH) -m refcomm bench $(BENCH_ARGS)

bench-ways: $(VENV)/.test
	$(BENCH) -m refcomm bench --ways --sizes 8,64K,1M,16M --compare --no-gloo

bench-ucc: PY = $(UCC)/bin/python
bench-ucc: $(UCC)/.test
	$(BENCH) -m refcomm bench --backend ucc $(BENCH_ARGS)

bench-costs: $(VENV)/.test
	$(BENCH) scripts/benchmark_costs.py
	REFCOMM_CHECK=0 $(BENCH) scripts/benchmark_costs.py polled
	$(PY) scripts/benchmark_monitor.py

bench-causes: $(VENV)/.test
	$(PY) scripts/benchmark_causes.py

bench-steps: $(VENV)/.test
	GLOO_SOCKET_IFNAME=lo $(BENCH) scripts/benchmark_steps.py

bench-pytest: $(VENV)/.test
	$(PY) scripts/benchmark_pytest.py

bench-verify: $(VENV)/.base
	$(BENCH) scripts/benchmark_verify.py

bench-exact-sum: $(VENV)/.base
	$(PY) scripts/benchmark_exact_sum.py

bench-torch: $(VENV)/.test
	GLOO_SOCKET_IFNAME=lo $(MPIEXEC) -n 2 $(PY) scripts/benchmark_torch.py
	GLOO_SOCKET_IFNAME=lo $(PY) scripts/benchmark_watch.py
	$(PY) scripts/benchmark_dumps.py

bench-libraries: $(LIBRARIES)/.test
	$(LIBRARIES)/bin/python scripts/benchmark_native.py

campaign: $(VENV)/.test
	$(PY) scripts/fault_campaign.py $(CAMPAIGN_ARGS)

clean:
	rm -rf .venv .venv-* build dist *.egg-info refcomm-runs

$(VENV)/.base: setup.cfg
	scripts/make_venv $(VENV) $(MPI)
	touch $@

$(VENV)/.test: setup.cfg
	scripts/make_venv $(VENV) $(MPI) test,lint,docs
	touch $@ $(VENV)/.base

$(UCC)/.test: FROM_CONDA = python=3.11 openmpi ucc=1.8 mpi4py numpy
$(UCC)/.test: FROM_PIP = --editable ".[test]"
$(LIBRARIES)/.test: FROM_CONDA = python=3.11 $(LIBRARIES_MPI) petsc4py 'h5py=*=mpi_$(LIBRARIES_MPI)*' mpi4py numpy
$(LIBRARIES)/.test: FROM_PIP = --editable . pytest pytest-mpi pytest-xdist
$(FENICS)/.test: FROM_CONDA = python=3.12 $(LIBRARIES_MPI) fenics-dolfinx numba mpi4py numpy
$(FENICS)/.test: FROM_PIP = --editable . pytest pytest-mpi numba-mpi
$(MATRIX_ENV)%/.test: FROM_PIP = --editable . ml_dtypes pytest pytest-mpi pytest-xdist
$(MATRIX_ENV)openmpi-4.1/.test: FROM_CONDA = python=3.12 openmpi=4.1 mpi4py numpy
$(MATRIX_ENV)oldest/.test: FROM_CONDA = python=3.10 mpich=3.4 mpi4py=4.0 numpy=1.24
$(MATRIX_ENV)oldest/.test: FROM_PIP += 'numpy==1.24.*'
$(MATRIX_ENV)newest/.test: FROM_CONDA = python=3.15
$(MATRIX_ENV)newest/.test: FROM_PIP += impi-rt
$(MATRIX_ENV)ucc-1.5/.test: FROM_CONDA = python=3.13 openmpi ucc=1.5.0 mpi4py numpy
$(UCC)/.test $(LIBRARIES)/.test $(FENICS)/.test $(MATRIX:%=$(MATRIX_ENV)%/.test): setup.cfg
	@test -n "$(CONDA)" || { echo "This needs conda-forge: put micromamba, mamba or conda on the PATH"; exit 1; }
	rm -rf $(@D)
	$(CONDA) create --yes --quiet --prefix $(@D) --override-channels --channel conda-forge $(FROM_CONDA) pip
	$(@D)/bin/python -m pip install --quiet $(FROM_PIP)
	touch $@
