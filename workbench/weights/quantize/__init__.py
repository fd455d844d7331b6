"""The maths of rounding: steps, error feedback and rate control."""
