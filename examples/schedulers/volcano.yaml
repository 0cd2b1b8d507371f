# Two nodes as a Volcano job. It must have one task, and both plugins.
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata: {name: train}
spec:
  schedulerName: volcano
  minAvailable: 2
  plugins: {env: [], svc: []}
  maxRetry: 10
  policies:  # the first that matches counts
    - {event: PodEvicted, action: RestartJob}
    - {exitCode: 75, action: RestartJob}  # a host was lost
    - {exitCode: 137, action: RestartJob}  # it was killed
    - {exitCode: 143, action: RestartJob}  # it was stopped
    - {event: PodFailed, action: TerminateJob}
  tasks:
    - name: worker
      replicas: 2
      template:
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 180  # longer than --grace
          containers:
            - name: train
              image: IMAGE  # with CANN, MindSpore and msctx
              workingDir: /job  # mount job.yaml and its output folder here, shared by all pods
              command: [bash, -c, "source /usr/local/Ascend/ascend-toolkit/set_env.sh && exec msctx launch job.yaml --max-restarts 3 --grace 150"]
              resources:
                limits: {huawei.com/Ascend910: 8}
