"""Each rule's device functions, by its name.

`update(weights, grad, moments, scalars)` returns the direction and the new moments. `moments` is a tuple of fp32
values, and `scalars` are the rule's own: those after the three that every rule has.
"""

from leanadam.backends.triton.rules import adam

RULES = {"adam": adam.ADAM, "rms_scaled": adam.RMS_SCALED}
