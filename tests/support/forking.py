"""Starting our own modules by a fork, which spares each new process the seconds that torch takes
to import. The child is still a process of its own, with its own streams, environment and exit.

Servers always start afresh, and so does all else under the `fresh_processes` fixture.
"""

import contextlib
import gc
import os
import runpy
import signal
import subprocess
import sys
import traceback
import warnings

is_on = True

_MODULE_COMMAND = [sys.executable, "-P", "-m"]
_MODULES = ("semiopen", "semiopen.runtime.enclave.entry_points.child")


class ForkedPopen(subprocess.Popen):
    def _execute_child(self, args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest):
        is_ours = list(args[:3]) == _MODULE_COMMAND and args[3] in _MODULES
        if not (is_on and is_ours and "torch" in sys.modules) or {"serve", "launch"} & {*args}:
            super()._execute_child(
                args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest
            )
            return
        # After two options for Windows, and `shell`, come both ends of the three pipes.
        pipes = rest[3:9]
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pid = os.fork()
        if self.pid == 0:
            status = 70
            try:
                _become_new_process((pipes[0], pipes[3], pipes[5]), cwd, env)
                if preexec_fn:
                    preexec_fn()
                status = _run_module([str(argument) for argument in args[3:]])
            finally:
                os._exit(status)
        self._child_created = True
        self._close_pipe_fds(*pipes)


def _become_new_process(streams, cwd, env):
    import torch

    from semiopen.runtime.client import sharing

    gc.freeze()  # The parent's objects must not be finalised here.
    os.setsid()
    for number, descriptor in enumerate(streams):
        if descriptor != -1:
            os.dup2(descriptor, number)
    # Replaced, not closed: the parent's objects still know these numbers.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor != nothing:
            os.dup2(nothing, descriptor, inheritable=False)
    sys.stdin, sys.stdout, sys.stderr = (
        open(number, mode, 1, "utf-8", closefd=False)  # noqa: SIM115
        for number, mode in enumerate("rww")
    )
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if cwd:
        os.chdir(cwd)
    if env is not None:
        env = dict(env)
        os.environ.clear()
        os.environ.update(env)
    warnings.resetwarnings()
    for category in (DeprecationWarning, ResourceWarning):
        warnings.simplefilter("ignore", category)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    torch.set_grad_enabled(True)
    sharing._clients.clear()
    sharing._accesses.clear()


def _run_module(arguments):
    sys.argv = arguments
    if arguments[0] != "semiopen":  # A package runs by its __main__, and stays imported.
        sys.modules.pop(arguments[0], None)
    try:
        runpy.run_module(arguments[0], run_name="__main__")
    except SystemExit as ending:
        return ending.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
    return 0
