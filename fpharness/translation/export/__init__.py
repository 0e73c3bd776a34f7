"""Exports a translation model to CTranslate2, transformers or ONNX. ``procedure.py`` has the steps in order."""
