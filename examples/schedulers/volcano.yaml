# Two nodes as a Volcano job. It must have one task, and both plugins.
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata: {name: train}
spec:
  schedulerName: volcano
  minAvailable: 2
  plugins: {env: [], svc: []}
  policies: [{event: PodFailed, action: TerminateJob}]
  tasks:
    - name: worker
      replicas: 2
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: train
              image: IMAGE  # with CANN, MindSpore and msctx
              workingDir: /job  # mount job.yaml and train.py here
              command: [bash, -c, "source /usr/local/Ascend/ascend-toolkit/set_env.sh && exec msctx launch job.yaml -- train.py"]
              resources:
                limits: {huawei.com/Ascend910: 8}
