"""Brings the resume files of earlier releases up to date, so that a run can go on."""
