VENV := .venv
# A version, or the path of an interpreter. uv finds it, or downloads it.
PYTHON ?= $(shell cat .python-version)
LOCAL_UV := $(CURDIR)/.venv-uv/bin/uv
UV := $(or $(shell command -v uv),$(LOCAL_UV))
INSTALL := "$(UV)" pip install --quiet --python $(VENV) --upgrade --editable

# The environment has its own ROS 2, as wheels, which must not mix with a sourced one.
ifdef ROS_DISTRO
unexport AMENT_PREFIX_PATH LD_LIBRARY_PATH PYTHONPATH RMW_IMPLEMENTATION ROS_DISTRO
endif

# uv installs no bytecode. Without it, every test's subprocess compiles torch's sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test gpu FORCE
.NOTPARALLEL:

demo: $(VENV)/.demo
	$(VENV)/bin/lidarseg demo $(if $(DATA),--data "$(patsubst ~/%,$(HOME)/%,$(DATA))") $(if $(SENSOR),--sensor "$(SENSOR)")

# Fills numba's cache on the core that mypy leaves idle; else both pytest workers would compile.
COMPILE_KERNELS = from lidarseg_ros import Segmenter; Segmenter(device="cpu", threads=1).warm_up()
test: $(VENV)/.test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/python -c '$(COMPILE_KERNELS)' & compiler=$$!; \
		$(VENV)/bin/mypy && $(VENV)/bin/lint-imports; status=$$?; wait $$compiler && exit $$status
	$(VENV)/bin/pytest --numprocesses 2 --dist worksteal

gpu: $(VENV)/.gpu
	PATH="$(abspath $(VENV))/bin:$$PATH" scripts/check_gpu

# pip runs in / because pyenv's python3 fails here unless it has the version of .python-version.
ENSURE_UV = "$(UV)" --version >/dev/null 2>&1 || (cd / \
	&& python3 -m venv --clear "$(CURDIR)/.venv-uv" && touch "$(CURDIR)/.venv-uv/COLCON_IGNORE" \
	&& "$(CURDIR)/.venv-uv/bin/pip" install --quiet uv)

# Holds the requested interpreter, the actual version and the environment's absolute path.
# The environment is rebuilt when one of them changes or its interpreter does not start.
PRINT_IDENTITY = $(VENV)/bin/python -c 'import sys; print(sys.argv[1], sys.version_info[:2], sys.prefix)' "$(PYTHON)"
$(VENV)/.identity: FORCE
	@$(ENSURE_UV)
	@test -s $@ && $(PRINT_IDENTITY) 2>/dev/null | cmp -s - $@ || { \
		rm -rf $(VENV) && "$(UV)" venv --seed --no-project --python "$(PYTHON)" $(VENV) \
		&& touch $(VENV)/COLCON_IGNORE && $(PRINT_IDENTITY) > $@; }

$(VENV)/.demo: setup.py requirements.txt $(VENV)/.identity
	$(INSTALL) '.[ros]'
	touch $@

$(VENV)/.test: setup.py requirements.txt $(VENV)/.identity
	$(INSTALL) '.[ros,train,ray,view,test,lint]'
	touch $@

$(VENV)/.gpu: $(VENV)/.test
	$(INSTALL) '.[ros,train,ray,test,lint,cuda]'
	touch $@
