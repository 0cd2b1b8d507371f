# Two nodes as a MindCluster AscendJob. The Scheduler pod has devices too, so it is node 0.
apiVersion: mindxdl.gitee.com/v1
kind: AscendJob
metadata:
  name: train
  labels:
    framework: mindspore
    ring-controller.atlas: ascend-910b
    fault-scheduling: grace  # MindCluster moves the job off a faulty host, after a SIGTERM
    fault-retry-times: "10"
spec:
  schedulerName: volcano
  runPolicy:
    schedulingPolicy: {minAvailable: 2, queue: default}
  successPolicy: AllWorkers
  replicaSpecs:
    Scheduler: &node
      replicas: 1
      restartPolicy: Never
      template:
        spec:
          terminationGracePeriodSeconds: 180  # longer than --grace
          containers:
            - name: ascend
              image: IMAGE  # with CANN, MindSpore and msctx
              workingDir: /job  # mount job.yaml and its output folder here, shared by all pods
              command: [bash, -c, "source /usr/local/Ascend/ascend-toolkit/set_env.sh && exec msctx launch job.yaml --max-restarts 3 --grace 150"]
              resources:
                requests: {huawei.com/Ascend910: 8}  # the operator counts the ranks by this
                limits: {huawei.com/Ascend910: 8}
              ports: [{name: ascendjob-port, containerPort: 2222}]
    Worker: *node
