"""segmentation-models-pytorch gives the same masks on our encoder as on its twin."""

import pytest
import segmentation_models_pytorch as smp
import torch
from helpers import randomize
from torch.testing import assert_close

SMALL_VIT = {"img_size": 64, "embed_dim": 24}


@pytest.mark.parametrize(
    ("decoder", "encoder", "arguments"),
    [
        ("DeepLabV3Plus", "convnext_atto", {}),
        ("DeepLabV3Plus", "convnextv2_atto", {"encoder_output_stride": 8}),
        ("DeepLabV3", "convnext_atto", {}),
        ("Unet", "convnext_atto", {}),
        ("FPN", "convnext_atto", {}),
        ("DPT", "vit_tiny_patch16_224", SMALL_VIT),
        ("DPT", "deit3_small_patch16_224", SMALL_VIT),
    ],
)
def test_masks_equal_the_twins(decoder, encoder, arguments):
    build = getattr(smp, decoder)
    twin, ours = (build(f"tu-{encoder}{end}", encoder_weights=None, **arguments).eval() for end in ("", "_nz"))
    # timm's feature wrapper flattens ConvNeXt's `stages.0` to `stages_0`, where ours holds the model whole.
    weights = randomize(twin.encoder.model, 0.05).state_dict()
    weights = {key.replace("stem_", "stem.").replace("stages_", "stages."): value for key, value in weights.items()}
    getattr(ours.encoder.model, "model", ours.encoder.model).load_state_dict(weights)
    rest = {key: value for key, value in twin.state_dict().items() if not key.startswith("encoder.")}
    torch.nn.Module.load_state_dict(ours, rest, strict=False)
    x = torch.randn(2, 3, 64, 64)
    assert_close(ours(x), twin(x), atol=1e-4, rtol=1e-4)

    ours.train()(x).sum().backward()
    assert next(ours.encoder.parameters()).grad.abs().sum() > 0


def test_a_saved_segmenter_reloads():
    model = smp.DeepLabV3Plus("tu-convnext_atto_nz", encoder_weights=None, norm="dyt").eval()
    model.save_pretrained("saved")
    x = torch.randn(1, 3, 64, 64)
    assert_close(smp.from_pretrained("saved").eval()(x), model(x))
