"""A ROS 2 node: `image` in; `saliency` (mono8) and `objects` (Detection2DArray) out.

    python examples/ros2_node.py --ros-args -r image:=/camera/color/image_raw

It needs ROS 2 (Humble or later) with cv_bridge and vision_msgs.
Run by the tests against mocks of those packages. Not run with ROS 2.
"""

import rclpy
from cv_bridge import CvBridge
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2D, Detection2DArray

import saledge


class SaliencyNode(Node):
    def __init__(self):
        super().__init__("saledge")
        self.tracker = saledge.Tracker(saledge.load())
        self.bridge = CvBridge()
        self.map_publisher = self.create_publisher(Image, "saliency", 1)
        self.object_publisher = self.create_publisher(Detection2DArray, "objects", 1)
        qos_profile = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
        self.create_subscription(Image, "image", self.on_image, qos_profile)

    def on_image(self, image):
        timestamp_s = image.header.stamp.sec + image.header.stamp.nanosec / 1e9
        result = self.tracker(self.bridge.imgmsg_to_cv2(image, "bgr8"), timestamp_s=timestamp_s)
        self.map_publisher.publish(self.bridge.cv2_to_imgmsg(result.map, "mono8", image.header))
        message = Detection2DArray(header=image.header)
        for item in result.objects():
            left, top, right, bottom = map(float, item.box_xyxy)
            detection = Detection2D(header=image.header, id=str(item.id))
            box = detection.bbox
            box.center.position.x, box.center.position.y = (left + right) / 2, (top + bottom) / 2
            box.size_x, box.size_y = right - left, bottom - top
            message.detections.append(detection)
        self.object_publisher.publish(message)


if __name__ == "__main__":
    rclpy.init()
    rclpy.spin(SaliencyNode())
