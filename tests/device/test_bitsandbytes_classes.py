import pytest

from leanadam_bnb import optim
from support.on_device import params_on, train_late
from support.training import assert_same, params_of

pytestmark = pytest.mark.filterwarnings("ignore:leanadam could not pin", "ignore:torch_npu's fused")


@pytest.mark.parametrize("move_to_device", [True, False])
def test_paged_state_is_loaded_where_it_is_asked_for_and_changes_no_bit(device, move_to_device):
    resident = train_late(optim.AdamW8bit(params_on(device)), 2)
    paged = optim.PagedAdamW8bit([param.detach().clone().requires_grad_() for param in params_of(resident)])
    paged.load_state_dict(resident.state_dict(), move_to_device)
    assert move_to_device or paged.memory().device_bytes == 0
    assert_same(*([param.cpu() for param in params_of(train_late(each, 2))] for each in (paged, resident)))
