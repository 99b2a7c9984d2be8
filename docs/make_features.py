"""Generates docs/features.md from the feature schema, on standard output."""

from common.flows.feature_schema import FEATURES

INTRODUCTION = """\
# Flow features

<!-- Generated: python -m docs.make_features > docs/features.md -->

These columns follow the seven that [identify a flow](flows.md#columns), in this order. The last three columns of the
table give each feature's header in other tools' files. An equal header does not promise an equal definition.

- A **length** is a packet's payload: what follows its TCP or UDP header.
- A **standard deviation** or variance is the sample's, over n − 1, and 0 for a single value. With no values, every
  statistic is 0. So is a rate over no time.
- A **bulk** is four or more packets with payload in one direction, at most 1 s apart. Payload the other way ends it.
- A gap of over 1 s begins a new **subflow**.
- A gap of over 5 s is **idle**. The packets before it, back to the previous idle gap, are one **active** stretch if
  they span any time. The flow's last stretch is not counted.

| name | unit | meaning | CICIDS2017 | CICFlowMeter v4 | corrected CICFlowMeter |
| --- | --- | --- | --- | --- | --- |
"""


def render_page() -> str:
    rows = (
        (
            f"`{feature.name}`",
            feature.unit,
            feature.description,
            feature.cicids2017,
            feature.cicflowmeter_v4,
            feature.corrected,
        )
        for feature in FEATURES
    )
    return INTRODUCTION + "".join("| " + " | ".join(cell or "" for cell in row) + " |\n" for row in rows)


if __name__ == "__main__":
    print(render_page(), end="")
