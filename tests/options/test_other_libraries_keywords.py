import pytest

import leanadam
from support.training import make_params

EXPORTED = [getattr(leanadam, name) for name in leanadam.__all__]
CLASSES = [each for each in EXPORTED if isinstance(each, type) and leanadam.Optimizer in each.__mro__[1:]]
OURS = {
    "optim_bits": "state=",
    "is_paged": "placement=",
    "min_8bit_size": "state_overrides",
    "percentile_clipping": "max_grad_norm",
    "block_wise": "block_size",
    "args": "leanadam_bnb",
    "adamw_mode": "decoupled_weight_decay",
    "adam_w_mode": "decoupled_weight_decay",
    "fp32_optimizer_states": "state=",
    "set_grad_none": "set_to_none",
}


@pytest.mark.parametrize("kind", CLASSES)
def test_a_class_names_our_keyword(kind):
    for theirs, ours in OURS.items():
        with pytest.raises(TypeError, match=rf"{kind.__name__}\(\) got .*'{theirs}'.*{ours}"):
            kind(make_params(shapes=[(4, 4)]), **{theirs: True})


def test_options_in_text_name_it_too():
    with pytest.raises(ValueError, match=r"'is_paged'.*placement='auto'"):
        leanadam.AdamW8bitConfig.parse("is_paged=true")
