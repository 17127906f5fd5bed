"""Classifies one iris with nothing but what protoc generates. See protos/README.md."""

import struct
import sys

import grpc
import prediction_service_pb2 as pb
from prediction_service_pb2_grpc import PredictionServiceStub


def main() -> None:
    address = sys.argv[1] if len(sys.argv) > 1 else "localhost:50051"
    flower = pb.TensorProto(
        dims=[1, 4],
        data_type=pb.TensorProto.FLOAT,
        raw_data=struct.pack("<4f", 5.1, 3.5, 1.4, 0.2),
    )
    # gRPC's own default would refuse a reply over 4 MiB.
    with grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)]) as channel:
        stub = PredictionServiceStub(channel)
        metadata = stub.GetModelMetadata(pb.GetModelMetadataRequest(model_name="iris"), timeout=10)
        request = pb.PredictRequest(model_name="iris", inputs={"measurements": flower})
        outputs = stub.Predict(request, timeout=10).outputs

    print("species:", outputs["species"].string_data[0].decode())
    labels = next(each.labels for each in metadata.outputs if each.name == "probabilities")
    # The input was raw, so numeric outputs are raw too.
    scores = struct.unpack(f"<{len(labels)}f", outputs["probabilities"].raw_data)
    for label, score in zip(labels, scores, strict=True):
        print(f"  {label}: {score:.3f}")


if __name__ == "__main__":
    main()
