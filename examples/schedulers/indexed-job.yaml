# Two nodes as a Kubernetes Indexed Job. The headless Service gives each pod a name that the other can resolve.
apiVersion: v1
kind: Service
metadata: {name: train}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          image: IMAGE  # with CANN, MindSpore and msctx
          workingDir: /job  # mount job.yaml and train.py here
          command: [bash, -c, "source /usr/local/Ascend/ascend-toolkit/set_env.sh && exec msctx launch job.yaml -- train.py"]
          resources:
            limits: {huawei.com/Ascend910: 8}
          env: [{name: NNODES, value: "2"}]
