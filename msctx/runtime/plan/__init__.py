"""Config + facts -> Plan: the calls that set one rank up, as data."""

from msctx.runtime.plan.planner import Plan, make_plan
from msctx.runtime.plan.step import Step

__all__ = ["Plan", "Step", "make_plan"]
