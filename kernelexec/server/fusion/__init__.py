"""SandboxFusion's `/run_code` and `/run_jupyter`, as training loops and graders call them."""
