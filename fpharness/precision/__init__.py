"""The wrappers that train a model in a chosen precision. Start with ``update.py``.

- The wrapper: ``wrappers.py`` has the public classes, ``wrapped_model.py`` sets a model up, and ``update.py`` trains.
- Each layer's mode: ``settings.py``, ``planning.py`` and ``linear_layers.py``.
- The forward pass: ``forward.py`` and ``weights.py``.
- The gradients: ``grad_hooks.py`` unscales them, ``gradients.py`` accumulates them, ``ranks.py`` reduces them, and
  ``evaluation.py`` measures and clips them. ``custom_functions.py`` checks a user's own autograd functions.
- The step: ``optimizers.py``, ``reevaluation.py`` for SAM and L-BFGS, and ``plain_steps.py`` for a loop's own step.
- Overflows and warnings: ``scaler.py``, ``skips.py``, ``notices.py`` and ``diagnostics/``.
"""
