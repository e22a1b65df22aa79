"""Lets jax-triton 0.4.1, which asks for Triton 3.7, run on a machine that is held at Triton 3.6."""

import contextlib


def allow_older_triton() -> None:
    """Call before `jax_triton` is imported. It does nothing on a newer Triton, or without one."""
    with contextlib.suppress(ImportError):
        from triton.backends.nvidia import driver

        if hasattr(driver, "TMA_TF32"):
            return
        driver.TMA_TF32 = 11
        from jax_triton.triton_lib import CompilationResult

        check = CompilationResult.__post_init__

        def check_with_default(result: CompilationResult) -> None:
            for meta in result.tensordesc_meta or ():
                meta.setdefault("is_im2col", False)
            check(result)

        CompilationResult.__post_init__ = check_with_default
