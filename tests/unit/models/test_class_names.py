"""`Classifier.class_names` of timm's and torchvision's models."""

import timm
import torchvision

from vea_dist import load_model


def test_class_names_come_from_the_metadata_of_published_weights(tmp_path, monkeypatch):
    net = timm.create_model("test_resnet", num_classes=2)
    timm.models._hub.save_for_hf(net, tmp_path, {"label_names": ["cat", "dog"]}, None, True)
    assert load_model(f"local-dir:{tmp_path}").class_names == ["cat", "dog"]

    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: None)
    assert load_model("test_resnet").class_names[1] == "goldfish, Carassius auratus"
    assert load_model("test_resnet", pretrained=False).class_names is None

    state = torchvision.models.squeezenet1_1().state_dict()
    monkeypatch.setattr("torchvision.models.WeightsEnum.get_state_dict", lambda *_, **__: state)
    assert load_model("torchvision:squeezenet1_1").class_names[1] == "goldfish"
