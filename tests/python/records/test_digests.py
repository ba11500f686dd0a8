"""Digests, beside those that KernelIndex publishes."""

import pytest
from made_up_records import LATENCY, edit

from tailfuse.records import digests, published


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ([15.0, -0.0, 1e-05, 1e-07, 1e20, 1e21], f"[15,0,0.00001,1e-7,1{'0' * 20},1e+21]"),
        ({"b": "\n\x1f/µ", "a": [True]}, '{"a":[true],"b":"\\n\\u001f/µ"}'),
        ({"\uffff": 1, "\U00010000": 2}, '{"\U00010000":2,"\uffff":1}'),  # In UTF-16's order.
    ],
)
def test_the_canonical_form_is_rfc_8785s(value, text):
    assert digests.canonical(value) == text.encode()


def test_a_digest_is_of_the_normalised_spec(bundle):
    def digest_after(field, value):
        edited = edit(bundle, field, value)
        manifests = edited["runs"][0]["run"], edited["implementations"][0]["manifest"]
        return list(map(digests.digest, manifests))

    unchanged = digest_after("runs[0].run.metadata.name", "other")
    assert digest_after(f"{LATENCY}.mean", "1000 us") == unchanged
    assert digest_after(f"{LATENCY}.mean", "1001 us") != unchanged
    dtypes = "implementations[0].manifest.spec.support.dtypes"
    assert digest_after(dtypes, ["tf32", "fp32", "tf32"]) == digest_after(dtypes, ["fp32", "tf32"])


# The leading digits of the workload's and the implementation's digests in KernelIndex's records.
PUBLISHED_DIGESTS = {
    "3": ("27db9905ee0c2816", "01d24279f7aed783"),
    "5": ("386f2c26e4f38650", "d5c0c5b6ff45b8a5"),
    "82": ("70533588eaace097", "efecbca5c5a2da94"),
    "94": ("cbe880fe0a1eb114", "68d3c1347ac9b864"),
    "100": ("25c761cb439d2d60", "69d8510f3d7dfe81"),
}


@pytest.mark.parametrize("known", published.problems(), ids=lambda known: known.number)
def test_a_published_problem_has_its_published_digests(known):
    found = (digests.digest(each)[7:23] for each in (known.workload, known.implementation))
    assert tuple(found) == PUBLISHED_DIGESTS[known.number]
    assert known.workload["spec"]["operationSpecDigest"] == digests.digest(known.operation)


def test_the_comparison_key_is_the_one_that_kernelindex_prints():
    (known,) = (each for each in published.problems() if each.number == "82")
    links = {
        "workloadDigest": digests.digest(known.workload),
        "protocolDigest": "sha256:547725b033a9911eae0c5ac362344a85aed824894ed4ab476af945b9bb491ea6",
        "environmentDigest": "sha256:89f9b28b06758f22a1df331fea58bfde"
        "2c9cc0f3627d1829509743ea538f0011",
    }
    key = digests.comparison_key({"spec": links}, known.workload, "latency:mean:ns")
    assert key.startswith("sha256:4ae0fa464cdaccba")
