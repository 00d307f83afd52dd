import pytest

import aether


def test_rule_on_a_token_symbol_is_evaluated(workflow, effects):
    @aether.tool
    def swap(token):
        effects.append(token)

    workflow.put_policy(argument_conditions=[{"action": "swap", "argument": "token", "one_of": ["USDC"]}])
    with aether.run("support", workflow.tenant):
        swap(token="USDC")
        with pytest.raises(aether.WorkflowGuardrailStop, match="DOGE"):
            swap(token="DOGE")
    assert effects == ["USDC"]
