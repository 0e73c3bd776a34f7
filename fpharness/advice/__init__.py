"""Predicts how few bits each layer of a trained model needs, without training it again.

``layers.py`` finds the layers that can be quantized. ``sensitivity.py`` measures what a mode does to the loss and the
gradients, and ``cost_model.py`` turns that into a predicted rise in held-out loss. ``search.py`` runs those steps for
every layer and mode, and chooses the cheapest plan. ``horizon.py`` extrapolates a prediction to a longer run, and
``answer.py`` puts the result into words.
"""
