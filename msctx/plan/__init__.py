"""Config + facts -> Plan: the calls that set one rank up, as data."""

from msctx.plan.planner import Plan, make_plan
from msctx.plan.step import Step

__all__ = ["Plan", "Step", "make_plan"]
