"""Each rule's device functions, by its name.

- `update(weights, grad, moments, scalars)` returns the direction and the new moments. `moments` is a tuple of fp32
  values, and `scalars` are the rule's own: those after the three that every rule has.
- `scalars(lr, others, step, clip)` returns all its scalars, in fp64. `others` points to the values of the rule's keys
  after `lr`. Without this function, a step waits for the device to learn a rate or a norm, and can't be captured.
"""

from leanadam.backends.triton.rules import adam, factored, lion, muon

RULES = {
    "adam": adam.ADAM,
    "rms_scaled": adam.RMS_SCALED,
    "lion": lion.LION,
    "muon": muon.MUON,
    "adam_factored": factored.ADAM_FACTORED,
}
