"""The SOC's side of the fleet protocol: message dispatch, job scheduling and job execution."""
