"""TFLite's operators beside the array."""
