from ckpt.fs.redact import redact, remember


def test_plain_words_beside_a_secret_stay_in_messages():
    url = "https://127.0.0.1/m?X-Amz-SignedHeaders=host&X-Amz-Signature=5ec2e7c0de"
    remember(url, {"host_key_policy": "strict"})
    assert redact("a strict host refused 5ec2e7c0de") == "a strict host refused ***"
